"""Arrays: their protocols, their frameworks' streams, and `DeviceArray`."""
