from types import SimpleNamespace


class CustomDataset:
    def __init__(self, dataset_path):
        self.dataset_path = dataset_path
        self.load_data()

    def load_data(self):
        raise ImportError("Please install vllm[bench] for bench support")


def get_samples(args, tokenizer):
    """A word is a token."""
    if args.dataset_name == "custom":
        prompts, length = [row["prompt"] for row in CustomDataset(args.dataset_path).data], args.custom_output_len
    else:
        prompts, length = ["x " * (args.random_prefix_len + args.random_input_len)], args.random_output_len
    chosen = (prompts * args.num_prompts)[: args.num_prompts]
    return [SimpleNamespace(prompt=text, prompt_len=len(text.split()), expected_output_len=length) for text in chosen]
