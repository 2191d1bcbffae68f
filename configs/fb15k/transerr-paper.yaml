# TransERR on FB15k with its paper's hyperparameters (Table 5) and its authors' learning rate schedule.
# This recipe has not been trained to completion.
# Hardware: 1 GPU.
data: fb15k
model: {width: 1500, initial: 0.018667}  # (margin + 2) / width
sampling: {batch: 1024, group: 1, negatives: 256, sides: alternate}
loss: {margin: 26, temperature: 1, penalty: 0.35}
optimiser: {rule: adam, rate: 0.0001, schedule: drops, drops: [0.5, 0.8]}
train: {steps: 300000, patience: 0}
evidence: {enabled: false}
