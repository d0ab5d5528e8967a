# The method's own schedule. A key that is set here changes that option of it.
warmup: null
refresh_every: null
dense_finish: null
