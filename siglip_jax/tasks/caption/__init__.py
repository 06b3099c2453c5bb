"""The tasks that train a vision-language model: caption and chat."""
