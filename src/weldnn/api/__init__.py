"""The NumPy front end: functions, layers and descriptors."""
