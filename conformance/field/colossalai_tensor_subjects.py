"""ColossalAI's two MetaTensors."""

from originals import load_original

from tensorlaws import TensorSubject

profiler = load_original("colossalai.fx.profiler.tensor").MetaTensor
analyzer = load_original("colossalai._analyzer._subclasses.meta_tensor").MetaTensor

SUBJECTS = [
    TensorSubject(
        name="colossalai_profiler_meta",
        wrap=lambda t: profiler(t, fake_device=t.device),
        unwrap=None,
    ),
    TensorSubject(name="colossalai_analyzer_meta", wrap=analyzer, unwrap=None),
]
