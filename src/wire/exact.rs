//! Corrects how ciborium reads what other encoders write.
//!
//! On its own it leaves a tuple's extra elements in the input, where they are read as the next
//! value. It also refuses `1` for a float and `1e12` for an integer, both of which JavaScript
//! encoders write, enums in maps of indefinite length, and borrowed strings over 4 KiB.

use std::fmt;

use serde::de::value::MapAccessDeserializer;
use serde::de::{self, DeserializeSeed, EnumAccess, IgnoredAny, IntoDeserializer, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};

/// Wraps a value, and each serde part that its decoding passes through.
pub(super) struct Exact<T>(pub(super) T);

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Exact<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        T::deserialize(Exact(deserializer)).map(Exact)
    }
}

impl<'de, S: DeserializeSeed<'de>> DeserializeSeed<'de> for Exact<S> {
    type Value = S::Value;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<S::Value, D::Error> {
        self.0.deserialize(Exact(deserializer))
    }
}

macro_rules! redirect {
    ($($($method:ident($($arg:ident: $type:ty),*))|+ => $target:ident($wrapper:path);)*) => {$($(
        fn $method<V: Visitor<'de>>(self, $(_: $type,)* visitor: V) -> Result<V::Value, D::Error> {
            self.0.$target($wrapper(visitor))
        }
    )+)*};
}

impl<'de, D: Deserializer<'de>> Deserializer<'de> for Exact<D> {
    type Error = D::Error;

    redirect! {
        deserialize_any() | deserialize_ignored_any() => deserialize_any(Exact);
        deserialize_bool() => deserialize_bool(Exact);
        deserialize_i8() | deserialize_i16() | deserialize_i32() | deserialize_i64() | deserialize_i128()
            | deserialize_u16() | deserialize_u32() | deserialize_u64() | deserialize_u128()
            => deserialize_any(Number::Integer);
        deserialize_u8() => deserialize_any(Number::Byte);
        deserialize_f32() | deserialize_f64() => deserialize_any(Number::Float);
        deserialize_char() | deserialize_str() | deserialize_string() => deserialize_string(Exact);
        deserialize_identifier() => deserialize_identifier(Exact);
        deserialize_bytes() | deserialize_byte_buf() => deserialize_byte_buf(Exact);
        deserialize_option() => deserialize_option(Optional);
        deserialize_unit() | deserialize_unit_struct(name: &str) => deserialize_unit(Exact);
        deserialize_seq() | deserialize_tuple(len: usize) | deserialize_tuple_struct(name: &str, len: usize)
            => deserialize_seq(Exact);
        deserialize_map() | deserialize_struct(name: &str, fields: &[&str]) => deserialize_map(Exact);
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(self, _: &str, visitor: V) -> Result<V::Value, D::Error> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        name: &'static str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, D::Error> {
        match name {
            // How the types in `ciborium::tag` ask for a tag.
            "@@TAG@@" => self.0.deserialize_enum(name, variants, visitor),
            _ => self.0.deserialize_any(Variant(visitor)),
        }
    }

    fn is_human_readable(&self) -> bool {
        self.0.is_human_readable()
    }
}

macro_rules! pass_on {
    ($($method:ident($($value:ident: $type:ty)?)),*) => {$(
        fn $method<E: de::Error>(self, $($value: $type)?) -> Result<V::Value, E> {
            self.0.$method($($value)?)
        }
    )*};
}

impl<'de, V: Visitor<'de>> Visitor<'de> for Exact<V> {
    type Value = V::Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.expecting(f)
    }

    pass_on! {
        visit_bool(value: bool), visit_i64(value: i64), visit_i128(value: i128), visit_u64(value: u64),
        visit_u128(value: u128), visit_f64(value: f64), visit_str(value: &str), visit_string(value: String),
        visit_bytes(value: &[u8]), visit_byte_buf(value: Vec<u8>), visit_unit()
    }

    /// serde's untagged and flattened types take a unit for `None`, but not the reverse.
    fn visit_none<E: de::Error>(self) -> Result<V::Value, E> {
        self.0.visit_unit()
    }

    fn visit_u8<E: de::Error>(self, _: u8) -> Result<V::Value, E> {
        Err(not_a_byte(&self))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, access: A) -> Result<V::Value, A::Error> {
        let mut parts = Parts { access, ended: false };
        let value = self.0.visit_seq(&mut parts)?;
        match parts.next_element::<IgnoredAny>()? {
            None => Ok(value),
            Some(_) => Err(de::Error::custom("an array has more elements than expected")),
        }
    }

    fn visit_map<A: MapAccess<'de>>(self, access: A) -> Result<V::Value, A::Error> {
        read_whole_map(access, |parts| self.0.visit_map(parts))
    }

    fn visit_enum<A: EnumAccess<'de>>(self, tagged: A) -> Result<V::Value, A::Error> {
        self.0.visit_enum(tagged)
    }
}

fn read_whole_map<'de, A: MapAccess<'de>, T>(
    access: A,
    read: impl FnOnce(&mut Parts<A>) -> Result<T, A::Error>,
) -> Result<T, A::Error> {
    let mut parts = Parts { access, ended: false };
    let value = read(&mut parts)?;
    match parts.next_key::<IgnoredAny>()? {
        None => Ok(value),
        Some(_) => Err(de::Error::custom("a map has more entries than expected")),
    }
}

/// The elements of an array or the entries of a map.
struct Parts<A> {
    access: A,
    /// Asking ciborium again after a break would read past it.
    ended: bool,
}

impl<A> Parts<A> {
    fn next<T, E>(&mut self, read: impl FnOnce(&mut A) -> Result<Option<T>, E>) -> Result<Option<T>, E> {
        let part = if self.ended { None } else { read(&mut self.access)? };
        self.ended = part.is_none();
        Ok(part)
    }
}

impl<'de, A: SeqAccess<'de>> SeqAccess<'de> for Parts<A> {
    type Error = A::Error;

    fn next_element_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>, A::Error> {
        self.next(|access| access.next_element_seed(Exact(seed)))
    }

    fn size_hint(&self) -> Option<usize> {
        self.access.size_hint()
    }
}

impl<'de, A: MapAccess<'de>> MapAccess<'de> for Parts<A> {
    type Error = A::Error;

    fn next_key_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>, A::Error> {
        self.next(|access| access.next_key_seed(Exact(seed)))
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, A::Error> {
        self.access.next_value_seed(Exact(seed))
    }

    fn size_hint(&self) -> Option<usize> {
        self.access.size_hint()
    }
}

struct Optional<V>(V);

impl<'de, V: Visitor<'de>> Visitor<'de> for Optional<V> {
    type Value = V::Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.expecting(f)
    }

    pass_on!(visit_none());

    fn visit_some<D: Deserializer<'de>>(self, deserializer: D) -> Result<V::Value, D::Error> {
        self.0.visit_some(Exact(deserializer))
    }
}

/// Reads an enum: a variant's name, or a map from that name to its content.
struct Variant<V>(V);

impl<'de, V: Visitor<'de>> Visitor<'de> for Variant<V> {
    type Value = V::Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.expecting(f)
    }

    fn visit_str<E: de::Error>(self, name: &str) -> Result<V::Value, E> {
        self.0.visit_enum(name.into_deserializer())
    }

    fn visit_map<A: MapAccess<'de>>(self, access: A) -> Result<V::Value, A::Error> {
        read_whole_map(access, |parts| self.0.visit_enum(MapAccessDeserializer::new(parts)))
    }
}

/// Reads a number however it was written, as the kind that the visitor wants.
enum Number<V> {
    Byte(V),
    Integer(V),
    Float(V),
}

macro_rules! integers {
    ($($method:ident($type:ty)),*) => {$(
        fn $method<E: de::Error>(self, value: $type) -> Result<V::Value, E> {
            match self {
                Number::Byte(visitor) | Number::Integer(visitor) => visitor.$method(value),
                Number::Float(visitor) => visitor.visit_f64(value as f64),
            }
        }
    )*};
}

impl<'de, V: Visitor<'de>> Visitor<'de> for Number<V> {
    type Value = V::Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Number::Byte(visitor) | Number::Integer(visitor) | Number::Float(visitor)) = self;
        visitor.expecting(f)
    }

    integers!(visit_i64(i64), visit_i128(i128), visit_u64(u64), visit_u128(u128));

    fn visit_u8<E: de::Error>(self, byte: u8) -> Result<V::Value, E> {
        match self {
            Number::Byte(visitor) => visitor.visit_u8(byte),
            other => Err(not_a_byte(&other)),
        }
    }

    fn visit_f64<E: de::Error>(self, value: f64) -> Result<V::Value, E> {
        match (self, whole_number(value)) {
            (Number::Byte(visitor) | Number::Integer(visitor), Some(whole)) => visitor.visit_i64(whole),
            (Number::Byte(visitor) | Number::Integer(visitor) | Number::Float(visitor), _) => visitor.visit_f64(value),
        }
    }
}

/// ciborium visits a `u8` only when it reads a byte string as an array. For any other type of
/// element that would misread a packed array of floats, say, as its bytes.
fn not_a_byte<E: de::Error>(expected: &dyn de::Expected) -> E {
    E::invalid_type(de::Unexpected::Other("a byte of a byte string"), expected)
}

/// The integer that `value` stands for. Past 2⁵³ it may already have been rounded.
pub(super) fn whole_number(value: f64) -> Option<i64> {
    (value.fract() == 0.0 && value.abs() < (1u64 << 53) as f64).then_some(value as i64)
}
