"""Splits scikit-learn's digits by label over six sites: python split_digits.py FOLDER

The images are from the UCI Optical Recognition of Handwritten Digits data (Alpaydin and Kaynak).
"""

import sys
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits


def split(folder):
    images, labels = load_digits(return_X_y=True)
    images = (images / 16).astype(np.float32)  # 16 is the scale's maximum, not the data's.
    test, train = np.split(np.random.default_rng(0).permutation(len(labels)), [len(labels) // 4])
    # Sorted by label and cut into twelve. A site gets two pieces, and so two to four digits.
    pieces = np.array_split(train[np.argsort(labels[train], kind="stable")], 12)
    parts = {f"site{i + 1}": np.concatenate(pieces[i::6]) for i in range(6)} | {"test": test}
    folder.mkdir(parents=True, exist_ok=True)
    for name, rows in parts.items():
        np.savez(folder / f"{name}.npz", images=images[rows], labels=labels[rows])


if __name__ == "__main__":
    split(Path(sys.argv[1]))
