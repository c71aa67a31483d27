// From Python's tensors and named tuples to the views of data.h, with their types and layouts checked.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <stdexcept>
#include <string>

#include "barrier.h"
#include "ops.h"

namespace headlong {
namespace {

namespace nb = nanobind;
using Array = nb::ndarray<nb::device::cpu>;

Array array_of(nb::handle tensor, size_t dimensions) {
  Array array = nb::cast<Array>(tensor, false);
  require(array.ndim() == dimensions, "a tensor has the wrong number of dimensions");
  for (size_t i = 0; i < dimensions; ++i)
    require(array.shape(i) && array.shape(i) <= INT_MAX, "a tensor is empty or too large");
  return array;
}

// Whether the array is laid out with these strides. A dimension of one has no stride to speak of.
bool has_strides(const Array& array, std::initializer_list<int64_t> strides) {
  size_t i = array.ndim() - strides.size();
  for (const int64_t stride : strides) {
    if (array.shape(i) > 1 && array.stride(i) != stride) return false;
    ++i;
  }
  return true;
}

Format format_of(const Array& array) {
  const auto [code, bits, lanes] = array.dtype();
  using Code = nb::dlpack::dtype_code;
  if (Code{code} == Code::Float && bits == 32) return Format::kFloat32;
  if (Code{code} == Code::Float && bits == 16) return Format::kFloat16;
  if (Code{code} == Code::Bfloat && bits == 16) return Format::kBFloat16;
  constexpr int kE4M3 = 10;  // DLPack's code, which older versions of nanobind do not name
  require(code == kE4M3 && bits == 8, "a tensor has an unsupported type");
  return Format::kFloat8;
}

template <class T>
Array typed(nb::handle tensor, size_t dimensions) {
  Array array = array_of(tensor, dimensions);
  require(array.dtype() == nb::dtype<T>(), sizeof(T) == 1          ? "a tensor is not uint8"
                                           : std::is_integral_v<T> ? "a tensor is not int32"
                                                                   : "a tensor is not float32");
  require(has_strides(array, {1}), "a tensor's rows are not contiguous");
  return array;
}

// [in] for each matrix of a stack, or null.
const int32_t* by_input(nb::handle tensor, bool stacked, int count, int in) {
  if (tensor.is_none()) return nullptr;
  const Array array = typed<int32_t>(tensor, 1 + stacked);
  require_shapes(array.size() == size_t(count) * in && int(array.shape(stacked)) == in &&
                 (!stacked || has_strides(array, {in, 1})));
  return static_cast<const int32_t*>(array.data());
}

SpanHeader header_of(const Argument& header) {
  if (header.is_none()) return {};
  const int groups = header["groups"], count = header["scales"];
  require(groups > 0 && std::has_single_bit(unsigned(groups)) && within(count - 1L, 1 << 24), "a weight is not packed");
  const int type = header["dtype"].index_in({"float32", "bfloat16", "float16"});
  return {std::countr_zero(unsigned(groups)), count, Format(type), header["has_zeros"]};
}

// Whether the header and the indices are those that the form's kernels expect.
bool has_own_parts(const Matrix& matrix, int groups) {
  const SpanHeader& header = matrix.header;
  if (!is_quantized(matrix.format)) return !header.count && !matrix.order && !matrix.scale_index;
  if (matrix.format <= Format::kMxfp4) return !header.count && !matrix.scale_index;
  if (matrix.format == Format::kNvfp4) {
    return header.count == 1 && header.type == Format::kFloat32 && !header.has_zeros && header.spans(groups) == 1 &&
           !matrix.scale_index;
  }
  return matrix.scale_index ? header.count && header.spans(groups) == 1 : header.count == 1;
}

Stack stack_of(nb::handle weight, bool stacked) {
  const Array data = array_of(weight.attr("data"), 3 + stacked);
  const nb::object kind = weight.attr("kind");
  const bool quantized = !kind.is_none();
  const Format format = quantized ? form_named(nb::cast<std::string_view>(kind)) : format_of(data);
  const Argument fields(weight.ptr());
  const int count = stacked ? data.shape(0) : 1, in = fields["in_features"];
  const Matrix matrix = {data.data(),
                         format,
                         fields["out_features"],
                         in,
                         fields["skip"],
                         header_of(fields["header"]),
                         fields["exact"],
                         by_input(weight.attr("order"), stacked, count, in),
                         by_input(weight.attr("scale_index"), stacked, count, in)};
  const int64_t bytes = count > 1 ? data.stride(0) * data.itemsize() : 0;
  const GroupSizes group = quantized ? sizes_of(format) : GroupSizes{1, kPanel, 0};
  require((quantized ? data.dtype() == nb::dtype<uint8_t>() : format != Format::kFloat8) &&
              within(matrix.skip, group.inputs) && within(matrix.in - 1L, INT_MAX / kPanel) &&
              within(matrix.out - 1L, 1 << 30) && (reinterpret_cast<uintptr_t>(matrix.data) | bytes) % 4 == 0 &&
              has_own_parts(matrix, matrix.groups(group.inputs)),
          "a weight is not packed");
  const int64_t depth = matrix.panel_bytes(group.inputs, group.packed_bytes) / kPanel;
  const int64_t* shape = data.shape_ptr() + stacked;
  require(shape[0] == ceil_div(matrix.out, kPanel) && shape[1] == depth && shape[2] == kPanel &&
              has_strides(data, {depth * kPanel, kPanel, 1}),
          "a weight is not packed");
  return {matrix, count, bytes};
}

// One layer's KV cache or, if `layered`, all layers'.
KVCache cache_of(nb::handle cache, bool layered) {
  const Array keys = array_of(cache.attr("keys"), 4 + layered), values = array_of(cache.attr("values"), 4 + layered);
  const int64_t* shape = keys.shape_ptr() + layered;
  const int pages = shape[0], heads = shape[1], key_dim = shape[3], value_dim = values.shape(3 + layered);
  const int64_t key = int64_t{key_dim} * kPanel, value = int64_t{round_up(value_dim, kPanel)} * kPanel;
  const Cache first = {keys.data(), values.data(),        format_of(keys),       pages, heads, key_dim,
                       value_dim,   keys.stride(layered), values.stride(layered)};
  require(std::equal(keys.shape_ptr(), shape + 3, values.shape_ptr()) && keys.dtype() == values.dtype() &&
              shape[2] == kPanel && has_strides(keys, {key, 1, kPanel}) &&
              has_strides(values, {value, value / kPanel, 1}) &&
              (pages == 1 || (first.key_page_stride >= heads * key && first.value_page_stride >= heads * value)),
          "a cache is not laid out in pages");
  return {first, layered ? int(keys.shape(0)) : 1, keys.stride(0), values.stride(0)};
}

}  // namespace

void fail(const char* problem) { throw std::invalid_argument(problem); }

Argument::Argument(PyObject* value, bool nullable) : value_(Py_NewRef(value)), nullable_(nullable) {}
Argument::~Argument() { Py_DECREF(value_); }

Argument Argument::operator[](const char* field) const { return Argument(nb::getattr(value_, field).ptr()); }
Argument Argument::operator[](int index) const { return Argument(nb::handle(value_)[index].ptr()); }
bool Argument::is_none() const { return value_ == Py_None; }

// Takes the first name off "a, b, c".
Argument Argument::take_field(std::string_view& names) const {
  const std::string field(names.substr(0, names.find(',')));
  names.remove_prefix(std::min(field.size() + 2, names.size()));
  return (*this)[field.c_str()];
}

const float* Argument::floats_or_null(int size) const {
  const List<float> list = or_null();
  require_shapes(!list.data || list.size == size);
  return list.data;
}

int Argument::index_in(std::initializer_list<std::string_view> names) const {
  const auto found = std::ranges::find(names, nb::cast<std::string_view>(nb::handle(value_)));
  require(found != names.end(), "a name is not one that the kernel knows");
  return found - names.begin();
}

void Argument::read(bool& value) const { value = nb::cast<bool>(nb::handle(value_)); }
void Argument::read(int& value) const { value = nb::cast<int>(nb::handle(value_)); }
void Argument::read(float& value) const { value = nb::cast<float>(nb::handle(value_)); }
void Argument::read(std::vector<int>& values) const { values = nb::cast<std::vector<int>>(nb::handle(value_)); }
void Argument::read(ShardBarrier*& barrier) const { barrier = &nb::cast<ShardBarrier&>(nb::handle(value_)); }
void Argument::read(Matrix& matrix) const { matrix = stack_of(value_, false).first; }
void Argument::read(Stack& stack) const { stack = stack_of(value_, true); }
void Argument::read(KVCache& cache) const { cache = cache_of(value_, true); }

template <class T>
void Argument::read(List<T>& list) const {
  const Array array = typed<T>(value_, 1);
  list = {static_cast<T*>(array.data()), int(array.shape(0))};
}

template <class T>
void Argument::read(Table<T>& table) const {
  const Array array = typed<T>(value_, 2);
  table = {static_cast<T*>(array.data()), int(array.shape(0)), int(array.shape(1)), array.stride(0)};
}

template void Argument::read(List<float>&) const;
template void Argument::read(List<int32_t>&) const;
template void Argument::read(Table<float>&) const;
template void Argument::read(Table<int32_t>&) const;
template void Argument::read(Table<uint8_t>&) const;

// A 2-D tensor counts as one head, with a head stride of 0 so that any head index finds it.
void Argument::read(Heads& heads) const {
  const bool by_head = nb::cast<int>(nb::getattr(value_, "ndim")) != 2;
  const Array array = typed<float>(value_, 2 + by_head);
  heads = {static_cast<float*>(array.data()), int(array.shape(0)), by_head ? int(array.shape(1)) : 1,
           int(array.shape(1 + by_head)),     array.stride(0),     by_head ? array.stride(1) : 0};
}

void Argument::read(Dense& dense) const {
  const Array array = array_of(value_, 2);
  dense = {array.data(), format_of(array), int(array.shape(0)), int(array.shape(1))};
  require(has_strides(array, {dense.width, 1}), "a tensor is not contiguous");
}

void Argument::read(Norm& norm) const {
  const Argument& own = *this;
  const List<float> weight = own["weight"];
  norm = {weight,
          own["bias"].floats_or_null(weight.size),
          own["eps"],
          own["centered"],
          own["adapted"].or_null(),
          own["adapter_slots"].or_null()};
  require(!norm.adapted.data || norm.adapted.width == weight.size * (norm.bias ? 2L : 1L),
          "adapters' norms have another width");
}

void Argument::read(LayerState& state) const {
  const Argument& own = *this;
  state = {own["pool"],       own["page_table"], own["checkpoint_table"], own["offset"], own["log_offset"],
           own["entry_size"], own["folds"],      own["previous"]};
}

void Argument::read(LayerCache& cache) const {
  const Argument& own = *this;
  cache = {cache_of(value_, false),  own["page_table"], own["window"],
           own["lengths"].or_null(), own["scales"][0],  own["scales"][1]};
  require(cache.window >= 0, "a window is negative");
  require(!cache.lengths.data || cache.lengths.size == cache.page_table.rows, "a slot has no length");
}

}  // namespace headlong
