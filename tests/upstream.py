"""The upstream source that we override or rely on the insides of. Run this file to print its present hashes."""

import hashlib
import inspect
import pkgutil

HASHES = {
    "transformers:Trainer._save_checkpoint": "a9111e30faa99339",
    "trl.trainer.utils:RepeatSampler": "ba139f4a43eeecd4",
    "trl.trainer.utils:add_fused_lm_head": "2145b30b584a6428",
    "trl:GRPOTrainer.__init__": "ac82e8bef5bac4f2",
    "trl:GRPOTrainer._calculate_rewards": "736ae29b083840b5",
    "trl:GRPOTrainer._compute_loss": "915e93617153e72a",
    "trl:GRPOTrainer._generate": "aa81c06f4213af8f",
    "trl:GRPOTrainer._generate_and_score_completions": "cbf5f031aaf7d624",
    "trl:GRPOTrainer._generate_single_turn": "3832c0061a5ccfb8",
    "trl:GRPOTrainer._get_grad_norm": "913ba6f52f074d10",
    "trl:GRPOTrainer._get_output_dir": "97172085342ac46c",
    "trl:GRPOTrainer._get_per_token_logps_and_entropies": "fb3fb570917471eb",
    "trl:GRPOTrainer._get_train_sampler": "36497afb4d311dc9",
    "trl:GRPOTrainer._load_best_model": "0e183d55a9db7414",
    "trl:GRPOTrainer._load_from_checkpoint": "a2804e8d93a297e3",
    "trl:GRPOTrainer._load_optimizer_and_scheduler": "005a30e555a90cc8",
    "trl:GRPOTrainer._prepare_inputs": "b90a8771e67c42b3",
    "trl:GRPOTrainer._run_epoch": "7b84b29795f808f6",
    "trl:GRPOTrainer._save": "b136889e87928376",
    "trl:GRPOTrainer._save_checkpoint": "1eb48b06e1a639ce",
    "trl:GRPOTrainer._send_telemetry": "2874be1110b3ddd3",
    "trl:GRPOTrainer.create_model_card": "88e9c36fccb534c0",
    "trl:GRPOTrainer.evaluate": "47001f3acc991bc4",
    "trl:GRPOTrainer.save_metrics": "7c9a667cb878d304",
    "trl:GRPOTrainer.save_model": "705727ee10c8f24f",
    "trl:GRPOTrainer.save_state": "df50efbfb935e1ea",
    "trl:GRPOTrainer.train": "9a3c2bcd066d8f99",
}


def source_of(name):
    return inspect.getsource(pkgutil.resolve_name(name))


if __name__ == "__main__":
    for name in HASHES:
        print(f'    "{name}": "{hashlib.sha256(source_of(name).encode()).hexdigest()[:16]}",')
