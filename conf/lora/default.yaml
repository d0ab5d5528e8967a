# The pruned model is frozen, and only adapters train. See docs/language-models.md.
rank: 8
alpha: 16
dropout: 0.0
layers: null
