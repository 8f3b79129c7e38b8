"""The trainer of the shipped weights. Images, augmentation and steps all stay on a GPU."""
