# Starts two ranks on a machine with no GPU.
# If the machine has one, hide it by setting CUDA_VISIBLE_DEVICES to the empty string.
# This file does not use accelerate's own `use_cpu`, which would start a single process.
# group: launcher
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
deepspeed_config:
  deepspeed_multinode_launcher: standard
num_machines: 1
num_processes: 2
main_process_port: 0  # The launcher takes any free port.
