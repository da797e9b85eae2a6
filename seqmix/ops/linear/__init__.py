"""Linear attention with gates and an erase term: the general form of the delta rule."""
