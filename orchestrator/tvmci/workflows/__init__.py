"""The typed requests, and what carries them out wherever the driver is: in this process or on a head."""
