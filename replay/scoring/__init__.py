"""Score a reply against a gold answer: True is correct, False is wrong and None is unscored."""
