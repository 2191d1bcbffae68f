# TransERR on FB15k-237 with its paper's hyperparameters (Table 5) and its authors' learning rate schedule.
# This recipe has not been trained to completion.
# Hardware: 1 GPU.
data: fb15k-237
model: {width: 1000, initial: 0.022}  # (margin + 2) / width
sampling: {batch: 2048, group: 1, negatives: 128, sides: alternate}
loss: {margin: 20, temperature: 0.5, penalty: 0.4}
optimiser: {rule: adam, rate: 0.001, schedule: drops, drops: [0.2, 0.5, 0.8]}
train: {steps: 100000, patience: 0}
evidence: {enabled: false}
