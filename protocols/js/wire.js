// Keys, envelopes and frames, as ../README.md defines them.

import { publicKeyFromRaw } from '@libp2p/crypto/keys'
import { decode, encode } from '@msgpack/msgpack'
import { blake2b } from '@noble/hashes/blake2.js'

const bytes = (...parts) => Buffer.concat(parts.map((part) => Buffer.from(part)))

export function prove (key, subject, prover, verifier) {
  return blake2b(bytes(`proof\0${prover}\0${verifier}\0${subject}`), { key, dkLen: 16 })
}

function signedBytes (domain, sequence, body) {
  const number = Buffer.alloc(8)
  number.writeBigUInt64BE(BigInt(sequence))
  return bytes(`gnus signed\0${domain}\0`, number, body)
}

export async function sign (privateKey, domain, message, sequence) {
  const body = encode(message)
  const signature = await privateKey.sign(signedBytes(domain, sequence, body))
  return { key: privateKey.publicKey.raw, sequence, body, signature }
}

export async function verify (envelope, domain) {
  const key = publicKeyFromRaw(envelope.key)
  const signed = signedBytes(domain, envelope.sequence, envelope.body)
  if (!await key.verify(signed, envelope.signature)) throw new Error(`a wrong signature on ${domain}`)
  return { signer: key.toString(), message: decode(envelope.body) }
}

export function frames (stream, maxBytes) {
  const read = async (count) => Buffer.from((await stream.read({ bytes: count })).subarray())
  return {
    async send (message) {
      const data = encode(message)
      const length = Buffer.alloc(4)
      length.writeUInt32BE(data.length)
      await stream.write(bytes(length, data))
    },
    async receive () {
      const length = (await read(4)).readUInt32BE()
      if (length > maxBytes) throw new Error(`a frame of ${length} bytes`)
      return decode(await read(length))
    }
  }
}
