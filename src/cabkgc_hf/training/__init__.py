"""Training stages, examples and calibration for the Transformers `Trainer`."""
