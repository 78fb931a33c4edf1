"""What a single fill does not say: draws, their pooling, and answers for single cells."""
