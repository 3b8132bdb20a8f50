from vllm.platforms.cuda import CudaPlatform


class Platform(CudaPlatform):
    @classmethod
    def get_static_graph_wrapper_cls(cls) -> str:
        return "vllm_check_results.wrapper.ComparingWrapper"
