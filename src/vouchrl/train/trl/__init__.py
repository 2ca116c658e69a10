"""The adapter on TRL. No other package names a private member of TRL, transformers, accelerate or PEFT."""
