"""Make a wandb run follow a run folder.

wandb's history only grows, while a resume takes a folder back to its checkpoint. So a step is sent only once no resume
can undo it. wandb then always holds the beginning of the folder's history, and to catch up is to send the rest.
"""
