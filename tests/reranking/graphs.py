"""Graphs with a known structure, and runs whose embedding is trained too briefly to learn it."""

import numpy as np

import wikikg_scale

SHORT_RUN_SETTINGS = {"model.width": 8, "train.steps": 20, "train.validations": 1, "runtime.threads": 1}


def make_citizenship_graph():
    """Nine in ten people are citizens of the country of their city of birth. The relation `knows` is noise."""
    rng = np.random.default_rng(0)
    rows = [(f"city{i}", "lies_in", f"country{i % 40}") for i in range(120)]
    citizens = []
    for person in range(1200):
        city, friend = rng.integers([120, 1200])
        country = city % 40 if rng.random() < 0.9 else rng.integers(40)
        rows += [(f"p{person}", "born_in", f"city{city}"), (f"p{person}", "knows", f"p{friend}")]
        citizens.append((f"p{person}", "citizen_of", f"country{country}"))
    return {"train": rows + citizens[400:], "valid": citizens[:250], "test": citizens[250:400]}


def make_random_graph():
    rows = np.random.default_rng(0).permutation(np.indices((150, 2, 150)).reshape(3, -1).T)[:3000]
    labels = np.char.add(np.array(["e", "r", "e"]), rows.astype(str))
    return {"train": labels[:2000], "valid": labels[2000:2400], "test": labels[2400:]}


def train_short_run(data, out, evidence=None, **settings):
    return wikikg_scale.train(
        data, out=out, evidence={"candidates": 8} | (evidence or {}), **SHORT_RUN_SETTINGS | settings
    )
