# A Task object that was passed to tenfold.run_experiment or tenfold.run_study, which set `key`.
_target_: tenfold.launch.in_memory.load_task
key: ???
environment_workers: null  # by default the object's attribute
