// From Python's tensors and named tuples to the plain arguments of ops.h, with their types and shapes checked.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <algorithm>
#include <climits>
#include <type_traits>
#include <utility>

#include "ops.h"

namespace headlong {

namespace nb = nanobind;
using Array = nb::ndarray<nb::device::cpu>;

inline Array array_of(nb::handle tensor, size_t dimensions) {
  Array array = nb::cast<Array>(tensor, false);
  require(array.ndim() == dimensions, "a tensor has the wrong number of dimensions");
  for (size_t i = 0; i < dimensions; ++i)
    require(array.shape(i) && array.shape(i) <= INT_MAX, "a tensor is empty or too large");
  return array;
}

// Whether the array is laid out with these strides. A dimension of one has no stride to speak of.
inline bool has_strides(const Array& array, std::initializer_list<int64_t> strides) {
  size_t i = array.ndim() - strides.size();
  for (const int64_t stride : strides) {
    if (array.shape(i) > 1 && array.stride(i) != stride) return false;
    ++i;
  }
  return true;
}

inline Format format_of(const Array& array) {
  const auto [code, bits, lanes] = array.dtype();
  using Code = nb::dlpack::dtype_code;
  if (Code{code} == Code::Float && bits == 32) return Format::kFloat32;
  if (Code{code} == Code::Float && bits == 16) return Format::kFloat16;
  if (Code{code} == Code::Bfloat && bits == 16) return Format::kBFloat16;
  constexpr int kE4M3 = 10;  // DLPack's code, which older versions of nanobind do not name
  require(code == kE4M3 && bits == 8, "a tensor has an unsupported type");
  return Format::kFloat8;
}

inline Format form_named(std::string_view name) {
  const auto found = std::ranges::find(kFormNames, name);
  require(found != std::end(kFormNames), "no such quantized form");
  return nth_form(found - kFormNames);
}

// Converts to whichever argument type is being initialized, so that a binding reads as a list of its fields.
class Argument {
 public:
  Argument(nb::handle value) : value_(nb::borrow(value)) {}

  template <class T>
  operator List<T>() const {
    const Array array = typed<T>(1);
    return {static_cast<T*>(array.data()), static_cast<int>(array.shape(0))};
  }

  template <class T>
  operator Table<T>() const {
    const Array array = typed<T>(2);
    return {static_cast<T*>(array.data()), static_cast<int>(array.shape(0)), static_cast<int>(array.shape(1)),
            array.stride(0)};
  }

  // A 2-D tensor counts as one head, with a head stride of 0 so that any head index finds it.
  operator Heads() const {
    if (nb::cast<Array>(value_, false).ndim() == 2) {
      const Table<float> table = *this;
      return {table.data, table.rows, 1, table.width, table.stride, 0};
    }
    const Array array = typed<float>(3);
    const auto size = [&](int index) { return static_cast<int>(array.shape(index)); };
    return {static_cast<float*>(array.data()), size(0), size(1), size(2), array.stride(0), array.stride(1)};
  }

  operator Matrix() const { return stack(false).first; }
  operator Stack() const { return stack(true); }

  operator Norm() const {
    const List<float> weight = unchecked(0);
    const float* bias = unchecked(1).floats_or_null(weight.size);
    const auto adapted = unchecked(4).or_null<Table<float>>();
    require(!adapted.data || adapted.width == weight.size * (bias ? 2L : 1L), "adapters' norms have another width");
    const auto places = unchecked(5).or_null<List<int32_t>>();
    return {weight, bias, nb::cast<float>(value_[2]), nb::cast<bool>(value_[3]), adapted, places};
  }

  operator Router() const {
    const auto integer = [&](int index) { return nb::cast<int>(value_[index]); };
    const auto flag = [&](int index) { return nb::cast<bool>(value_[index]); };
    const float* bias = unchecked(1).floats_or_null(nb::cast<int>(value_[0][1]));
    return {bias, integer(2), flag(3), flag(4), nb::cast<float>(value_[5]), integer(6), integer(7), integer(8)};
  }

  operator Routes() const {
    const Routes routes = group<Routes, 2>();
    require(routes.expert.width == routes.weight.width, "routes differ in width");
    return routes;
  }

  operator ExpansionState() const {
    const auto field = [&](int index) { return unchecked(index); };
    const ExpansionState f = {field(0), field(1), field(2), field(3), field(4),  field(5),
                              field(6), field(7), field(8), field(9), field(10), nb::cast<int>(value_[11])};
    const int rows = f.source.size, levels = f.score.rows, members = f.members.size;
    require(f.token.rows == int64_t{levels} * rows && f.logprob.rows == f.token.rows && f.origin.rows == levels &&
                std::min(f.token.width, f.logprob.width) >= kBranches && f.score.width == rows &&
                f.origin.width == rows && f.owner.size == rows && f.page_table.rows == members &&
                f.spare_pages.rows == members && f.num_positions > 0,
            "the tensors' shapes do not agree");
    return f;
  }

  operator LayerCache() const {
    const int window = nb::cast<int>(value_[3]);
    require(window >= 0, "a window is negative");
    const float key_scale = nb::cast<float>(value_[5][0]), value_scale = nb::cast<float>(value_[5][1]);
    const LayerCache layer = {cache(false), unchecked(2), window, unchecked(4).or_null<List<int32_t>>(),
                              key_scale,    value_scale};
    require(!layer.lengths.data || layer.lengths.size == layer.page_table.rows, "a slot has no length");
    return layer;
  }

  // One layer's KV cache or, if `layered`, all layers' pages as those of one layer.
  Cache cache(bool layered) const {
    const Array keys = array_of(value_[0], 4 + layered), values = array_of(value_[1], 4 + layered);
    const int64_t *shape = keys.shape_ptr() + layered, pages = shape[0], heads = shape[1];
    const int64_t layers = layered ? keys.shape(0) : 1, key_dim = shape[3], value_dim = values.shape(3 + layered);
    const int64_t key = key_dim * kPanel, value = round_up(value_dim, kPanel) * kPanel;
    require(std::equal(keys.shape_ptr(), shape + 3, values.shape_ptr()) && keys.dtype() == values.dtype() &&
                shape[2] == kPanel && layers * pages <= INT_MAX && has_strides(keys, {heads * key, key, 1, kPanel}) &&
                has_strides(values, {heads * value, value, value / kPanel, 1}) &&
                (layers == 1 || (keys.stride(0) == pages * heads * key && values.stride(0) == pages * heads * value)),
            "a cache is not laid out in pages");
    return {keys.data(), values.data(), format_of(keys), int(layers * pages), int(heads), int(key_dim), int(value_dim)};
  }

  // None gives null data.
  template <class View>
  View or_null() const {
    if (value_.is_none()) return {};
    return *this;
  }

  const float* floats_or_null(int size) const {
    const auto list = or_null<List<float>>();
    require(!list.data || list.size == size, "the tensors' shapes do not agree");
    return list.data;
  }

  operator Slots() const { return group<Slots, 6>(); }
  operator SlotSettings() const { return group<SlotSettings, 11>(); }
  operator SlotRules() const { return group<SlotRules, 22>(); }
  operator Entries() const { return group<Entries, 8, true>(); }
  operator Rows() const { return group<Rows, 9>(); }
  operator Draws() const { return group<Draws, 5, true>(); }
  operator Scores() const { return group<Scores, 4>(); }
  operator Samples() const { return group<Samples, 4>(); }
  operator Candidates() const { return group<Candidates, 4>(); }
  operator Moves() const { return group<Moves, 2>(); }

  int length() const { return static_cast<int>(nb::len(value_)); }

  // A field of a named tuple, all of whose tensors must be as long as its last.
  Argument at(int index) const {
    require(unchecked(index).length() == unchecked(length() - 1).length(), "tensors of one group differ in length");
    return unchecked(index);
  }

 private:
  Argument unchecked(int index) const { return Argument(value_[index]); }

  Stack stack(bool stacked) const {
    const Array data = array_of(value_[0], 3 + stacked);
    const bool quantized = !value_[3].is_none();
    const Format format = quantized ? form_named(nb::cast<const char*>(value_[3])) : format_of(data);
    const Matrix matrix = {data.data(), format, nb::cast<int>(value_[1]), nb::cast<int>(value_[2]),
                           nb::cast<int>(value_[4])};
    const int count = stacked ? data.shape(0) : 1;
    const int64_t bytes = count > 1 ? data.stride(0) * data.itemsize() : 0;
    const GroupSizes group = quantized ? sizes_of(format) : GroupSizes{1, kPanel, 0};
    require((quantized ? data.dtype() == nb::dtype<uint8_t>() : format != Format::kFloat8) &&
                within(matrix.skip, group.inputs) && within(matrix.in - 1L, INT_MAX / kPanel) &&
                within(matrix.out - 1L, 1 << 30) && (reinterpret_cast<uintptr_t>(matrix.data) | bytes) % 4 == 0,
            "a weight is not packed");
    const int64_t depth = matrix.groups(group.inputs), width = group.packed_bytes;
    const int64_t* shape = data.shape_ptr() + stacked;
    require(shape[0] == ceil_div(matrix.out, kPanel) && shape[1] == depth && shape[2] == width &&
                has_strides(data, {depth * width, width, 1}),
            "a weight is not packed");
    return {matrix, count, bytes};
  }

  // A named tuple, field by field. If it is `Sized`, its first field is a count and not a column.
  template <class Group, int Fields, bool Sized = false>
  Group group() const {
    require(length() == Fields, "a group has the wrong number of tensors");
    return [&]<int... I>(std::integer_sequence<int, I...>) {
      return Group{(Sized && I == 0 ? unchecked(I) : at(I))...};
    }(std::make_integer_sequence<int, Fields>{});
  }

  template <class T>
  Array typed(size_t dimensions) const {
    Array array = array_of(value_, dimensions);
    require(array.dtype() == nb::dtype<T>(), sizeof(T) == 1          ? "a tensor is not uint8"
                                             : std::is_integral_v<T> ? "a tensor is not int32"
                                                                     : "a tensor is not float32");
    require(has_strides(array, {1}), "a tensor's rows are not contiguous");
    return array;
  }

  nb::object value_;
};

}  // namespace headlong
