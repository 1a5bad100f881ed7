"""The engine of `sampler=torch`: a scheduler, a block manager and a model runner."""
