// Layer normalisation over the last axis, and its gradient. layernorm/__init__.py wraps the two.
#include <dlpack_bridge/nanobind.hpp>

#include <cmath>
#include <cstring>
#include <vector>

// C++17 has no bfloat16. It is the upper half of a float.
struct bfloat16 {
    uint16_t bits;

    bfloat16(float value) {
        uint32_t word;
        std::memcpy(&word, &value, sizeof word);
        word += 0x7fff + (word >> 16 & 1);  // to the nearest, with ties to even
        bits = std::isnan(value) ? 0x7fc0 : static_cast<uint16_t>(word >> 16);
    }
    operator float() const {
        uint32_t word = uint32_t{bits} << 16;
        float value;
        std::memcpy(&value, &word, sizeof value);
        return value;
    }
};

template <>
struct dlb::dtype_of<bfloat16> {
    static constexpr DLDataType value{kDLBfloat, 16, 1};
    static constexpr char name[] = "bfloat16";
};

template <class T>
using Rows = dlb::tensor<T, dlb::c_order>;
template <class T>
using Vector = dlb::tensor<T, dlb::c_order, dlb::ndim<1>>;
template <class T>
using Wide = std::conditional_t<std::is_same_v<T, double>, double, float>;

// A sum in separate lanes, which a compiler may vectorise.
template <class Number, class Term>
Number sum(int64_t count, Term term) {
    constexpr int lanes = 16;
    Number parts[lanes] = {}, total = 0;
    int64_t at = 0;
    for (; at + lanes <= count; at += lanes) {
        for (int lane = 0; lane < lanes; lane++) parts[lane] += term(at + lane);
    }
    for (; at < count; at++) total += term(at);
    for (Number part : parts) total += part;
    return total;
}

// One row, with a mean of 0 and a variance of 1.
template <class T>
struct Standardised {
    const T *row;
    Wide<T> mean, scale;

    Standardised(const T *row, int64_t width, double eps) : row(row), mean(0), scale(1) {
        mean = sum<Wide<T>>(width, *this) / width;
        auto squares =
            sum<Wide<T>>(width, [this](int64_t at) { return (*this)(at) * (*this)(at); });
        scale = static_cast<Wide<T>>(1 / std::sqrt(squares / width + eps));
    }
    Wide<T> operator()(int64_t at) const {
        return (row[at] - mean) * scale;
    }
};

// Nothing else compares the arguments' shapes when a kernel is called as it is.
void check(bool shapes_agree) {
    if (!shapes_agree) throw std::invalid_argument("the shapes of the arguments do not agree");
}

template <class T>
int64_t width_of(const Rows<const T> &x, const Vector<const T> &weight) {
    check(x.ndim() && x.shape(x.ndim() - 1) == weight.size());
    return weight.size();
}

template <class T>
void forward(Rows<const T> x, Vector<const T> weight, Vector<const T> bias, double eps, Rows<T> y) {
    int64_t width = width_of(x, weight);
    check(bias.size() == width && y.size() == x.size());
    for (int64_t start = 0; start < x.size(); start += width) {
        Standardised<T> row(x.data() + start, width, eps);
        T *out = y.data() + start;
        for (int64_t at = 0; at < width; at++) out[at] = row(at) * weight(at) + bias(at);
    }
}

template <class T>
void backward(Rows<const T> dy, Rows<const T> x, Vector<const T> weight, double eps, Rows<T> dx,
              Vector<T> dweight, Vector<T> dbias) {
    int64_t width = width_of(x, weight);
    check(dy.size() == x.size() && dx.size() == x.size());
    check(dweight.size() == width && dbias.size() == width);
    std::vector<double> weight_sums(width), bias_sums(width);  // over any number of rows
    for (int64_t start = 0; start < x.size(); start += width) {
        Standardised<T> row(x.data() + start, width, eps);
        const T *given = dy.data() + start;
        auto slope = [&](int64_t at) { return Wide<T>(given[at]) * weight(at); };
        Wide<T> mean = sum<Wide<T>>(width, slope) / width;
        Wide<T> along =
            sum<Wide<T>>(width, [&](int64_t at) { return slope(at) * row(at); }) / width;
        for (int64_t at = 0; at < width; at++) {
            weight_sums[at] += given[at] * row(at);
            bias_sums[at] += given[at];
        }
        for (int64_t at = 0; at < width; at++) {
            dx.data()[start + at] = (slope(at) - mean - row(at) * along) * row.scale;
        }
    }
    for (int64_t at = 0; at < width; at++) {
        dweight(at) = static_cast<Wide<T>>(weight_sums[at]);
        dbias(at) = static_cast<Wide<T>>(bias_sums[at]);
    }
}

template <class T>
void define_for(nanobind::module_ &m) {
    dlb::def(m, "layer_norm", forward<T>, "x", "weight", "bias", "eps", "y");
    dlb::def(m, "layer_norm_backward", backward<T>, "dy", "x", "weight", "eps", "dx", "dweight",
             "dbias");
}

NB_MODULE(kernels, m) {
    define_for<float>(m);
    define_for<double>(m);
    define_for<bfloat16>(m);
}
