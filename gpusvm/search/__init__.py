"""`SVMSearchCV`: a grid search that trains its folds and candidates together."""
