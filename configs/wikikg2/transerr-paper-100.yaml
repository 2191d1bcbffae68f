# TransERR on ogbl-wikikg2 with its authors' settings for embedding dimension 100.
# Hardware: 1 GPU, as the batch is too small to distribute.
data: ogbl-wikikg2
model: {width: 100, initial: 0.1}  # (margin + 2) / width
sampling: {batch: 512, group: 1, negatives: 128, sides: alternate, filter_known: false}
loss: {margin: 8, temperature: 1, penalty: 0}
optimiser: {rule: adam, rate: 0.001, schedule: drops, drops: [0.5]}
train: {steps: 800000, validations: 4, patience: 0}
evidence: {enabled: false}
