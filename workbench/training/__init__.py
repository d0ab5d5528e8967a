"""Configuration and the training loop. Private, apart from `wb.train`."""
