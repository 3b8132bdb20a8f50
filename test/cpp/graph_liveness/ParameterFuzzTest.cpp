#include "Fixtures.h"

#include <cstring>
#include <random>

namespace c10::cuda::liveness::test {
namespace {

using Bytes = std::vector<char>;
using Role = Parameter::Role;
using Words = std::vector<std::pair<Address, Evidence>>;

// Exactly as long as it claims, so that AddressSanitizer sees an overrun.
Bytes randomBytes(std::mt19937_64& random) {
  Bytes bytes(random() % 80);
  for (size_t i = 0; i < bytes.size();) {
    const uint64_t edge = uint64_t{1} << (random() % 64);
    const uint64_t value = random() % 2 == 0 ? edge - random() % 2 : random();
    const size_t size = std::min<size_t>(4 << random() % 2, bytes.size() - i);
    std::memcpy(&bytes[i], &value, size);
    i += size;
  }
  return bytes;
}

void expectWords(ArrayRef<char> bytes, Role role, Words& words) {
  const Evidence evidence = role == Role::Argument && bytes.size() == 8
      ? Evidence::Parameter
      : Evidence::Field;
  Address value = 0;
  for (size_t i = 0; role != Role::Fill && i < bytes.size(); ++i) {
    value = value >> 8 | Address{static_cast<uint8_t>(bytes[i])} << 56;
    const bool is_zero_and_number =
        evidence == Evidence::Field && value << 32 == 0 && value >> 44 == 0;
    if (i % 8 == 7 && value >> 16 != 0 && value >> 57 == 0 &&
        !is_zero_and_number) {
      words.emplace_back(value, evidence);
    }
  }
}

// Gives a library's kernel these parameters, and counts the words found.
size_t check(Bytes bytes, const std::vector<Parameter>& parameters) {
  Record record;
  record.bytes = std::move(bytes);
  record.parameters = parameters;
  record.nodes.push_back(
      {.kernel = "k",
       .is_transparent = false,
       .parameters = {0, endOf(parameters)}});
  Words expected;
  for (const auto& [role, range] : parameters) {
    expectWords(range.of(record.bytes), role, expected);
  }
  Words words;
  attribute(record, {}, [&](const Access& access) {
    words.emplace_back(access.address, access.evidence);
    return false;
  });
  EXPECT_EQ(words, expected);
  return words.size();
}

TEST(ParameterFuzz, OneParameterAtAnyAlignment) {
  std::mt19937_64 random(1);
  size_t found = 0;
  for (int round = 0; round < 50'000; ++round) {
    const Bytes bytes = randomBytes(random);
    const Index skip = random() % (bytes.size() + 1);
    found += check(bytes, {{Role::Argument, {skip, endOf(bytes)}}});
  }
  EXPECT_TRUE(found > 1000);
}

TEST(ParameterFuzz, ParametersWithAnyLayout) {
  constexpr std::array kRoles{Role::Argument, Role::Packed, Role::Fill};
  std::mt19937_64 random(2);
  size_t found = 0;
  for (int round = 0; round < 50'000; ++round) {
    const Bytes bytes = randomBytes(random);
    std::vector<Parameter> parameters(random() % 5);
    for (auto& [role, range] : parameters) {
      role = kRoles.at(random() % kRoles.size());
      range.begin = random() % (bytes.size() + 1);
      const Index size = random() % 2 == 0 ? 8 : random() % 90;
      range.end = std::min(range.begin + size, endOf(bytes));
    }
    found += check(bytes, parameters);
  }
  EXPECT_TRUE(found > 1000);
}

} // namespace
} // namespace c10::cuda::liveness::test
