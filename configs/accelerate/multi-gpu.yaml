# Starts a rank on each GPU of one machine. Give their number with --num_processes.
# group: launcher
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
deepspeed_config:
  deepspeed_multinode_launcher: standard
num_machines: 1
num_processes: 8
main_process_port: 0  # The launcher takes any free port.
