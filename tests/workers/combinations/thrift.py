"""Saves a CPU from unpacking each quantised matrix anew for every product, which took a quarter of a sweep's time."""

from unittest import mock

from moeray.kernels.matrix import Matrix


def remembering_weights(known):
    """A context manager, inside which weights must not change. `known` holds each matrix, and so its address."""
    unpack = Matrix.dequantized

    def dequantized(matrix, dtype):
        if (key := (matrix.values.data_ptr(), matrix.values.shape, dtype)) not in known:
            known[key] = matrix, unpack(matrix, dtype)
        return known[key][1]

    return mock.patch.object(Matrix, "dequantized", dequantized)
