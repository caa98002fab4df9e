"""The images of a split as a sample of independent groups. Confidence intervals and the paired test share it."""

from itertools import cycle

import numpy as np


class GroupedSample:
    """The images of one split, aggregated into cells. A cell holds the images of one class in one group.

    Images with equal `group_ids` may be correlated, also across classes. Without `group_ids`, each image is a group.
    Class and group indices count only the classes and groups that occur; `labels` has the label of each class index.
    """

    def __init__(self, labels: np.ndarray, group_ids: np.ndarray | None = None) -> None:
        self.labels, self.image_classes, self.class_sizes = np.unique(labels, return_inverse=True, return_counts=True)
        self.class_count = len(self.labels)
        image_groups = np.arange(len(labels)) if group_ids is None else np.unique(group_ids, return_inverse=True)[1]
        self.group_count = int(image_groups.max()) + 1
        self.is_grouped = self.group_count < len(labels)

        cell_keys, self._image_cells, self.cell_sizes = np.unique(
            image_groups * self.class_count + self.image_classes, return_inverse=True, return_counts=True
        )
        self.cell_groups, self.cell_classes = np.divmod(cell_keys, self.class_count)
        self.cell_weights = self.cell_sizes / self.class_sizes[self.cell_classes]  # they sum to 1 in each class
        self.group_weights = self.sum_by_group(self.cell_weights)
        self.is_sole_cell = self.cell_weights == 1  # its class has no other group

    def average_by_cell(self, image_values: np.ndarray) -> np.ndarray:
        return np.bincount(self._image_cells, image_values) / self.cell_sizes

    def sum_by_class(self, cell_values: np.ndarray) -> np.ndarray:
        return np.bincount(self.cell_classes, cell_values)

    def sum_by_group(self, cell_values: np.ndarray) -> np.ndarray:
        return np.bincount(self.cell_groups, cell_values)

    def estimate_variance(self, deviations: np.ndarray, weights: np.ndarray, frequencies: np.ndarray) -> float:
        """Return the cluster-robust variance of the mean over the classes of their weighted means.

        There are K observations of each group, and observation k of group g counts `frequencies[k, g]` times.
        `deviations` (K, cells) are measured from the class mean, or for a sole cell from a mean over several classes.
        `weights` are the cells' weights in the class means, for one observation. With `deviations` (R, K, cells), the
        result is the sum of R variances.
        """
        cell_frequencies = frequencies[:, self.cell_groups]
        squared_weights = self.sum_by_class(cell_frequencies.sum(0) * weights**2)[self.cell_classes]
        # A cell pulls its class mean toward itself, which shrinks its deviation. These factors undo that. For n cells
        # of equal weight, `variance_factors` is (n − 1) / n. The covariances get the jackknife's factor.
        variance_factors = np.where(self.is_sole_cell, weights, 1 - 2 * weights + squared_weights)
        covariance_factors = np.where(self.is_sole_cell, np.sqrt(weights), 1 - weights)
        residuals = weights * deviations
        variance = (cell_frequencies * residuals**2 / variance_factors).sum()

        covariance = 0.0  # between the classes within a group
        if len(weights) > self.group_count:
            rows = (residuals / covariance_factors).reshape(-1, len(weights))
            for row, group_frequencies in zip(rows, cycle(frequencies)):
                covariance += group_frequencies @ (self.sum_by_group(row) ** 2 - self.sum_by_group(row**2))
        # With few groups, a negative covariance is more likely noise than real, so it does not narrow an interval.
        return float(variance + max(covariance, 0)) / self.class_count**2

    def compute_degrees_of_freedom(self) -> float:
        """Return Satterthwaite's degrees of freedom of `estimate_variance`, assuming that all cells vary equally.

        Both the classes with the fewest groups and the groups with the highest weights limit them.
        """
        class_variances = self.sum_by_class(self.cell_weights**2)
        class_degrees = np.maximum(1 / class_variances - 1, 1)
        class_limit = class_variances.sum() ** 2 / (class_variances**2 / class_degrees).sum()
        group_limit = (self.group_weights**2).sum() ** 2 / (self.group_weights**4).sum() - 1
        return float(max(min(class_limit, group_limit), 1))
