"""Everything that depends on a model's family or tokenizer."""
