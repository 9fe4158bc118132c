"""The quick timing model, which judges finished mappings. No policy imports it."""
