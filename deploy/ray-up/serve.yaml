# What the cluster serves. A model's keys are the flags of `moeray serve`, with underscores; see docs/scaling.md.
applications:
  - name: moeray
    import_path: moeray:build_app
    args:
      num_routers: 2
      models:
        - model: Qwen/Qwen3-30B-A3B # 61 GB of weights: one GPU of 80 GB
          device: cuda # `auto` would take CPUs while no GPU machine has joined
          tensor_parallel_size: 1
          num_engines: 1
          watchdog_seconds: 30
