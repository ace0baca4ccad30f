"""The fitted model, with every decision rule: values, labels, votes, probabilities, precision."""
