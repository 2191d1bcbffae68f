# TransERR on ogbl-wikikg2 with shared negatives and the row-wise optimiser, for 25 epochs like the paper's recipe.
# The hyperparameters are the WD50K recipe's. Accuracy on ogbl-wikikg2 has not been measured.
# Hardware: 1 GPU, or more if the embedding table does not fit on one.
data: ogbl-wikikg2
model: {width: 200, identity: 1}
sampling: {batch: 4096, group: 64, negatives: 128, sides: mixed, filter_known: false}
loss: {margin: 4, temperature: 2, penalty: 0}
optimiser: {rule: row-wise, rate: 0.003, decay_from: 0.5}
train: {steps: 100000, validations: 4}
evidence: {hold_back: 10000}  # OGB forbids fitting on validation labels
