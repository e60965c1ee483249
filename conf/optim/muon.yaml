# Muon for the inner matrices. The rest takes AdamW, at multiples of Muon's rate.
name: muon
lr: 0.045
momentum: 0.85
iterations: 4
weight_decay: 0.02
betas: [0.7, 0.99]
embedding_lr_scale: 2.0
embedding_decay: 0.0
head_lr_scale: 0.5
