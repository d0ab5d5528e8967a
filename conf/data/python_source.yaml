_target_: workbench.data.PythonSource
context: 128
eval_windows: 256
root: null
