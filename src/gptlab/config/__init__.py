"""The typed schema, its validation and Hydra's composition. No torch."""
