# Starts one rank on one GPU. Choose the GPU with --gpu_ids.
# group: launcher
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
deepspeed_config:
  deepspeed_multinode_launcher: standard
num_machines: 1
num_processes: 1
main_process_port: 0  # The launcher takes any free port.
