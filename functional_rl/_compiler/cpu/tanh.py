"""A vector tanh that is ten times as fast as Sleef's, which would take nearly half of PPO's update.

It is a ratio of two polynomials, fitted for the least relative error on [0, 9.02], beyond which tanh is 1 in
float32. With rounding, that error is below 4e-7.
"""

import re

HELPERS = """
template <typename Vector>
static inline Vector quick_tanh(const Vector& given) {
    if constexpr (std::is_same_v<typename Vector::value_type, float>) {
        const Vector x = at::vec::clamp(given, Vector(-9.02f), Vector(9.02f)), square = x * x;
        const auto series = [&](float a, float b, float c, float d) {
            Vector sum = at::vec::fmadd(Vector(d), square, Vector(c));
            for (const float term : {b, a, 1.0f}) sum = at::vec::fmadd(sum, square, Vector(term));
            return sum;
        };
        const Vector above = series(0.133826822f, 0.00349745131f, 2.06357181e-05f, 1.33841453e-08f);
        const Vector below = series(0.467160046f, 0.0258843377f, 0.0003288507f, 7.7901899e-07f);
        return at::vec::clamp(x * above / below, Vector(-1.0f), Vector(1.0f));
    } else {
        return given.tanh();
    }
}
"""


def quickened(source: str) -> str:
    """The kernel that Inductor wrote, with this tanh."""
    source, count = re.subn(r"\b(tmp\d+)\.tanh\(\)", r"quick_tanh(\1)", source)
    return HELPERS + source if count else source
