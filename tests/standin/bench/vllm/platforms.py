def resolve_current_platform_cls_qualname():
    return "vllm.platforms.cpu.CpuPlatform"
