"""What front ends for training frameworks share: cutting a model into segments and running them."""
