"""The checks of `moeray doctor`."""
