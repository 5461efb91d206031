"""scikit-learn's logistic regression by SGD, on the digits."""

import numpy as np
from sklearn.linear_model import SGDClassifier

from fedq.adapters.scikit import SklearnTrainer

ESTIMATOR = SGDClassifier(loss="log_loss", learning_rate="constant", eta0=0.05)


def trainer(path):
    data = np.load(path)
    return SklearnTrainer(ESTIMATOR, data["images"], data["labels"], classes=range(10))
