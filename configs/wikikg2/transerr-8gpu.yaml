# transerr.yaml with eight times the batch size, so that the batch size per GPU is unchanged.
# Accuracy on ogbl-wikikg2 has not been measured.
# Hardware: 8 GPUs.
data: ogbl-wikikg2
model: {width: 200, identity: 1}
sampling: {batch: 32768, group: 64, negatives: 128, sides: mixed, filter_known: false}
loss: {margin: 4, temperature: 2, penalty: 0}
optimiser: {rule: row-wise, rate: 0.008, decay_from: 0.5}
train: {steps: 12500, validations: 4}
evidence: {hold_back: 10000}  # OGB forbids fitting on validation labels
