"""From labelled pictures to samples and cached features."""
