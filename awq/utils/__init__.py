"""An import path of AutoAWQ's."""
