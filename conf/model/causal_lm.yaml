_target_: workbench.models.causal_lm
name: openai-community/gpt2
pretrained: true
revision: null
