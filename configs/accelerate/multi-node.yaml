# Starts the ranks of one node in a job that has several.
# Run it on every node, with --machine_rank I and --main_process_ip ADDRESS_OF_NODE_0.
# To change the job's size, give --num_machines, and --num_processes for the ranks of all nodes together.
# If a node's name resolves to a loopback address, set GLOO_SOCKET_IFNAME to the interface that joins the nodes.
# group: launcher
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
deepspeed_config:
  deepspeed_multinode_launcher: standard  # The default writes the environment, secrets too, to a file.
num_machines: 2
num_processes: 16
main_process_port: 29500
same_network: true
