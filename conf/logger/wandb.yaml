kind: wandb
name: ${oc.env:WANDB_NAME,null}  # null is the directory's name, or the arm and the seed
project: ${oc.env:WANDB_PROJECT,gptlab}
entity: null  # null is WANDB_ENTITY, or else your default team
mode: auto  # auto follows WANDB_MODE and `wandb offline`; or online, offline
timeout: 20  # seconds to wait for the service before recording offline
