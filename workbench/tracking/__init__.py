"""The run directory and its W&B mirror. Private, apart from `wb.Run` and `wb.load_run`."""
